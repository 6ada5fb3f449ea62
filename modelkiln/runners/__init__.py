"""What runs a converted model, behind one interface."""

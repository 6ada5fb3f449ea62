"""What the routes of every feature share: errors, forms, specs, paging and signatures."""

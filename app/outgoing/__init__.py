"""Requests to addresses that users name. All of them go through `guard.Guard`."""

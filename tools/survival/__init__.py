"""Kills `meshwright train` at random moments, and checks that it comes to the same end."""

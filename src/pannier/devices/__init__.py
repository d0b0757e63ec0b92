"""What memory and cores are really free."""

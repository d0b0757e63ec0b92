"""Starting the server at login, with the service manager of each system."""

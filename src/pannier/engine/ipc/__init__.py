"""What the server and its children say to each other. Nothing native is imported here."""

"""Sources that need no cluster: manifest files, and model discovery from engine URLs."""

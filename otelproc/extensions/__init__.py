"""State that components share. The component graph passes it to their constructors."""

"""The passes that leave standard operators only, a file for each."""

"""From a file as people save it to numeric columns in time order."""

"""Many runs side by side: their table, groups of seeds, and which settings matter."""

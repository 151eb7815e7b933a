"""Many runs side by side: their summaries, and which of them did best."""

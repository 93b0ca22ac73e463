"""Strategy tables, and the plans that they compile into."""

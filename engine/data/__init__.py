"""Files to rows: one reader for every recipe."""

"""What every feature stands on: precision state, recipes, checks and safe commits."""

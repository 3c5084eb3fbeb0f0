"""Other tools' spellings of what mixprec does."""

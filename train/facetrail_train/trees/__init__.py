"""Training the cascade of regression trees."""

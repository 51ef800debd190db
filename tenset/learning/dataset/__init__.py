"""Select, featurize, store and split records."""

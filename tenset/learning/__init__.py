"""From records to a cost model: features, datasets and models."""

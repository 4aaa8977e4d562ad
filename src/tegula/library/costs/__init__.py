"""Which tile suits a product, by a model of its time."""

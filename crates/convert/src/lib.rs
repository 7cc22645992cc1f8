//! Sources, the model cache, recipes and the conversion pipeline.

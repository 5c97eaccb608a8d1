"""What rerankers and embedders share: queries with their documents, file formats, qrels, metrics and pooling."""

"""The papers' models: a backbone, an RoI extractor, a similarity head and optional refinement."""

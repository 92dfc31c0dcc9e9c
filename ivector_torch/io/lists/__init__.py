"""Lists as people save them: corpora, trials, scores, turns and vectors."""

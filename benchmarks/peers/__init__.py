"""One module per tool, with one function per stage that it has: `stage(workload) -> Measurement`.

The outputs that are compared:
    mfcc                  the first utterance's cepstra, without c0
    ubm_pass, posteriors  each Gaussian's total count; the same for shortlists
    e_step                the first Gaussian's Σ N E[w wᵀ], without the row and column where Kaldi keeps its means
    m_step                the new T of the heaviest Gaussian
    extraction            the first i-vectors
    plda_training         the ratios of between-speaker to within-speaker variance
    plda_scoring, eer     the first scores; the rate
"""

COMPARED = 8  # utterances

"""Who spoke when: from cells of speech, through clustering and VBx, to turns with names."""

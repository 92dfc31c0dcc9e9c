"""Fitting, adapting and calibrating a whole system. The commands and `IVectorSystem` both call this."""

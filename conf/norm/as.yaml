method: as

method: t

method: zt

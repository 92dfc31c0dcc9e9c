method: z

method: concat

def uneven(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]

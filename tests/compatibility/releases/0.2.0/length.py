def length(trace):
    return len(trace.reply.encode())

def write_columns(path, sequences, encoding="utf-8"):
    text = "\n".join("".join(" ".join(token) + "\n" for token in s) for s in sequences)
    path.write_text(text, encoding=encoding)
    return path

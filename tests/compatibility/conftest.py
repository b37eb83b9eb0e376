collect_ignore = ["release"]

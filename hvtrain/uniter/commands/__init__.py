"""What `hvtrain train`, `infer`, `check` and `demo` do."""

"""`watch` inside other libraries' trainers. Each module needs the library that it is named for."""

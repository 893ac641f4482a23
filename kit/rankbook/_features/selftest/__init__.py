"""`rankbook selftest`, and the reader and judge of cases that the tests share with it."""

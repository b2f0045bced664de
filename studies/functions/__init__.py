"""`verify --function` on faulty code, and on correct code that others wrote."""

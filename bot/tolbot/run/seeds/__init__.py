"""`--seeds`: tries each test on other inputs, and diagnoses the one that fails worst."""

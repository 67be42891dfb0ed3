"""One definition per model family."""

"""`make gpu-check`: what only a GPU can prove, on random models of real size. Without a GPU it runs at toy size."""

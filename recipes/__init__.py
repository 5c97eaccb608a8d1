"""Scripts to run, copy and edit. `zeroloop copy NAME` puts one into the working directory."""

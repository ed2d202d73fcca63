"""What every layer needs: errors, caches, files, devices and checks of arguments."""

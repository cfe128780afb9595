# What draws the report and `show --dot` in the tests. `./dev test` installs it apart from the rest.
name: solder-browser
channels:
  - conda-forge
  - nodefaults
dependencies:
  - firefox
  - geckodriver
  - gtk3
  - alsa-lib
  - graphviz

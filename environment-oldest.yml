# The oldest supported versions, for `make test-oldest`. Those from pip are of Colab's age.
name: rankbook-oldest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.10
  - pip
  - pip:
      - ipykernel==6.17.1
      - ipython==7.34.0
      - ipywidgets==7.7.1
      - jupyter-client==7.4.9
      - plotly==5.24.1
      - traitlets==5.7.1

# micromamba env create -f environment.yml    (or conda, or mamba), from this folder
name: rankbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch-cpu=2.13
  - anywidget
  - cloudpickle
  - ipyparallel>=9.2
  - ipywidgets
  - jinja2
  - jupyterlab
  - numpy
  - plotly
  - psutil
  - pip
  - pip:
      - --editable .

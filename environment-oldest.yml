# Where `make test-oldest` starts: what Colab has installed of all that rankbook uses, as listed in
# googlecolab/backend-info. Colab has torch 2.11; 2.10 is the oldest that rankbook supports.
name: rankbook-oldest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.10
  - numpy=2.1.3
  - pip
  - pip:
      - anywidget==0.9.21
      - cloudpickle==3.1.2
      - debugpy==1.8.15
      - decorator==4.4.2
      - ipykernel==6.17.1
      - ipyparallel==8.8.0
      - ipython==7.34.0
      - ipywidgets==7.7.1
      - jinja2==3.1.6
      - jupyter-client==7.4.9
      - jupyter-core==5.9.1
      - nbclient==0.10.4
      - nbformat==5.11.1
      - packaging==26.3
      - plotly==5.24.1
      - psutil==5.9.5
      - pyzmq==27.0.2
      - tornado==6.6
      - tqdm==4.67.3
      - traitlets==5.7.1

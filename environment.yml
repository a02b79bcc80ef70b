# conda env create -f environment.yml && conda activate steadfit
name: steadfit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch-cpu>=2.11  # for CUDA: pytorch-gpu
  - pyro-ppl>=1.9.1
  - numpy>=2.0
  - scipy>=1.13
  - matplotlib-base>=3.9
  - astropy-base>=7.0
  - pandas>=2.2
  - pyarrow>=17
  - corner>=2.2
  - h5py>=3.11
  - tqdm>=4.66
  - arviz>=0.23
  - jupyterlab>=4.2
  - ipywidgets>=8.1
  - pip
  - pip:
      - --editable .

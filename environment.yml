# conda env create -f environment.yml && conda activate steadfit
name: steadfit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.14
  - pytorch-cpu>=2.11  # for CUDA: pytorch-gpu
  - pyro-ppl>=1.9.1
  - numpy>=2.3
  - scipy>=1.16
  - matplotlib-base>=3.10
  - astropy-base>=7.0
  - pandas>=2.3
  - pyarrow>=22
  - corner>=2.2
  - h5py>=3.15
  - tqdm>=4.66
  - arviz>=1
  - jupyterlab>=4.2
  - ipywidgets>=8.1
  - pip
  - pip:
      - --editable .

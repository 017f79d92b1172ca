# The compiler and every C++ library.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=15.3.0
  - sysroot_linux-64=2.28
  - lld=21.1.8
  - patchelf=0.19.2
  - libgrpc=1.83.1
  - libprotobuf=7.35.1
  - libabseil=20260526.0
  - libboost-headers=1.91.0
  - glog=0.7.1
  - gtest=1.18.0
  - cli11=2.7.2
  - libonnx=1.22.0
  - libhwy=1.4.0
  - eigen=5.0.1
  - re2=2025.11.05
  - highs=1.15.1
  - yaml-cpp=0.8.0
  - zlib=1.3.2
  - prometheus-cpp=1.3.0
  - openssl=3
  - libcurl=8.23.0

# make -f examples/cpp/Makefile PREFIX=DIR, where DIR has conda-forge's onnxruntime-cpp and nlohmann_json.
PREFIX ?= $(CONDA_PREFIX)
CXXFLAGS ?= -O1 -Wall -Wextra

here := $(dir $(lastword $(MAKEFILE_LIST)))
prefix := $(abspath $(PREFIX))
headers := $(prefix)/include/onnxruntime/core/session

build/train: $(here)train.cpp $(here)safetensors.h
	$(if $(wildcard $(headers)),,$(error PREFIX='$(PREFIX)' is not a conda prefix with onnxruntime-cpp))
	mkdir -p $(@D)
	$(CXX) -std=c++17 $(CXXFLAGS) -isystem $(headers) -isystem $(prefix)/include $< -o $@ \
		$(LDFLAGS) -L$(prefix)/lib -Wl,-rpath,$(prefix)/lib -lonnxruntime

# Compiles each models/NAME.onnx into build/NAME.onnx, again whenever a file that it read has changed.
AUTODIFF ?= autodiff
AUTODIFF_FLAGS ?= --strict

TRAINING_MODELS := $(patsubst models/%,build/%,$(wildcard models/*.onnx))

.PHONY: all
all: $(TRAINING_MODELS)

build/%.onnx: models/%.onnx | build
	$(AUTODIFF) $< -o $@ --depfile $@.d $(AUTODIFF_FLAGS)

build:
	mkdir -p $@

-include $(TRAINING_MODELS:=.d)

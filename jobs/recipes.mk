# The recipes: `make label INPUT=reviews.csv MODEL=Qwen/Qwen3-8B OUTPUT=out/labels ARGS='--limit 100'`.
# To use them in another Makefile, copy this folder and `include` this file.
#
# The targets are phony, because batchgen itself knows what is left to do: it resumes a job that was
# interrupted, and returns at once, without loading a model, from one that is finished.

RECIPES := $(dir $(lastword $(MAKEFILE_LIST)))
BATCHGEN ?= batchgen
RECIPE_OUTPUT = $(or $(OUTPUT),out/$@)
RECIPE_INPUT = $(if $(INPUT),"$(INPUT)")
RECIPE_FLAGS = $(if $(MODEL),--model "$(MODEL)") $(ARGS)

.PHONY: label extract synthesize translate caption best-of-n

label: $(INSTALLED) ## recipe: one of some labels for each row, with probabilities
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)label.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

extract: $(INSTALLED) ## recipe: JSON that fits a schema
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)extract.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

synthesize: $(INSTALLED) ## recipe: synthetic data, with several samples for each row
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)synthesize.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

translate: $(INSTALLED) ## recipe: translation by beam search
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)translate.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

caption: $(INSTALLED) ## recipe: a caption for each image in a folder
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)caption.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

best-of-n: $(INSTALLED) ## recipe: sample several answers, then judge each
	$(BATCHGEN) run $(RECIPE_INPUT) --job $(RECIPES)sample.toml -o "$(RECIPE_OUTPUT)-samples" $(RECIPE_FLAGS)
	$(BATCHGEN) run "$(RECIPE_OUTPUT)-samples" --job $(RECIPES)judge.toml -o "$(RECIPE_OUTPUT)" $(RECIPE_FLAGS)

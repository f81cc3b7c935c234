#pragma once

#include <string>

#include "checkpoint/model_config.h"
#include "data/data_spec.h"
#include "train/run/settings.h"

namespace tonic {

// A model, and how to train it unless flags say otherwise.
struct Recipe {
  ModelConfig model;
  Settings settings;

  // A file chose the vocabulary size, so a given tokenizer does not.
  bool fixed_vocabulary = false;
};

// `config` is a preset, or a YAML file of a preset and overrides. `arch`, unless empty, names the family.
Recipe read_recipe(const std::string& config, const std::string& arch);

// For weights that have been trained already. `config` is a YAML file, or empty.
Recipe fine_tuning_recipe(const ModelConfig& model, bool with_lora, const std::string& config = {},
                          const std::string& objective = "sft");

// What a YAML file says in place of the flags that are no settings. A preset says nothing.
struct JobFile {
  std::string model;  // To fine-tune.
  bool has_lora = false;
  std::string objective = "sft";
  std::string teacher;
  std::vector<std::string> rewards;
  std::vector<std::string> reward_commands;
  DataSpec data;
  std::string chat_template;
  std::string output_dir;
};

JobFile read_job_file(const std::string& config);

}  // namespace tonic
